cmake_minimum_required(VERSION 3.24)
project(fp8overlap LANGUAGES CXX)

set(FP8OVERLAP_ARCHS "89;90a;100;120" CACHE STRING "GPU architectures; empty builds the CPU half")
set(FP8OVERLAP_CUBLAS_HINTS "" CACHE STRING "Further folders that may hold cublasLt.h")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(FP8OVERLAP_ARCHS)
  list(TRANSFORM FP8OVERLAP_ARCHS APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Neither part links torch, the driver or cuBLASLt: those are opened at run time.
add_library(core STATIC
  csrc/host/alignment.cpp
  csrc/host/control.cpp
  csrc/host/mapping.cpp
  csrc/host/watchdog.cpp)
target_include_directories(core PUBLIC csrc)
target_compile_options(core PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
target_link_libraries(core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

pybind11_add_module(_C NO_EXTRAS
  csrc/bindings/control.cpp
  csrc/bindings/module.cpp
  csrc/bindings/program.cpp
  csrc/bindings/steps.cpp
  csrc/bindings/tensors.cpp)
target_link_libraries(_C PRIVATE core)
# As one unit, since pybind11's headers take most of each file's time.
set_target_properties(_C PROPERTIES UNITY_BUILD ON)
# Keeps the static CUDA runtime's symbols apart from those of the runtime that torch loads.
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)

if(FP8OVERLAP_ARCHS)
  find_path(FP8OVERLAP_CUBLAS_INCLUDE cublasLt.h REQUIRED NO_DEFAULT_PATH
    HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${FP8OVERLAP_CUBLAS_HINTS})

  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cpp csrc/kernels/*.cu)
  target_sources(core PRIVATE ${cuda_sources})
  target_sources(_C PRIVATE csrc/bindings/cuda.cpp)
  list(JOIN FP8OVERLAP_ARCHS "," architectures)
  target_compile_definitions(core PUBLIC FO_WITH_CUDA FO_ARCHITECTURES="${architectures}")
  target_compile_options(core PUBLIC $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_include_directories(core SYSTEM PUBLIC
    ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${FP8OVERLAP_CUBLAS_INCLUDE})

  if("90a" IN_LIST FP8OVERLAP_ARCHS)
    file(GLOB hopper_sources CONFIGURE_DEPENDS csrc/kernels/sm90/*.cu)
    add_library(hopper OBJECT ${hopper_sources})
    set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_include_directories(hopper PRIVATE csrc)
    target_compile_options(hopper PRIVATE --expt-relaxed-constexpr)
    target_sources(core PRIVATE $<TARGET_OBJECTS:hopper>)
    target_compile_definitions(core PRIVATE FO_WITH_HOPPER)
  endif()
endif()

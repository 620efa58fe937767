# shellcheck shell=bash
# Sourced by the other scripts. `prepare [EXTRA]` finds or makes a Python environment, builds the
# extension in the checkout, and leaves the interpreter in $python. docs/design.md has the rules.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

say() { echo "fp8overlap: $*" >&2; }

# The compute capabilities of this machine's GPUs, one a line, as in 9.0.
gpus() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9.]+$' || true
}

# Whether the interpreter $1 has all that the extra $2 needs. Prints what it lacks.
has_all() {
  local modules=(torch numpy tqdm setuptools pybind11)
  [[ -z $2 ]] || modules+=(build hypothesis matplotlib mpi4py pytest)
  [[ -z $2 ]] || modules+=(accelerate peft safetensors transformers)
  [[ -z $2 || -n $(gpus) ]] || modules+=(compressed_tensors) # Its tests run only without a GPU.
  [[ $2 != dev ]] || modules+=(clang_format mypy ruff)
  "$1" - "${modules[@]}" <<'PYTHON'
import sys
from importlib import metadata, util

sys.path.pop(0)  # The checkout's build/ would pass for the package of that name.
missing = [name for name in sys.argv[1:] if not util.find_spec(name)]
if "torch" not in missing and [*map(int, metadata.version("torch").split(".")[:2])] < [2, 11]:
    missing.append("torch>=2.11")
print(*missing)
sys.exit(bool(missing))
PYTHON
}

pip_install() { "$python" -m pip install --quiet "$@"; }

# Installs what `pip install` would put into a build environment, so that later builds are
# incremental and need no network.
install_build_requirements() {
  local query listing requirements
  pip_install build
  for query in 'build_system_requires' 'get_requires_for_build("editable")'; do
    listing=$("$python" -c "
import build, pyproject_hooks
builder = build.ProjectBuilder('.', runner=pyproject_hooks.quiet_subprocess_runner)
print(*builder.$query, sep='\n')")
    mapfile -t requirements <<<"$listing"
    [[ -z $listing ]] || pip_install "${requirements[@]}"
  done
}

# Gives the project's own environment NVIDIA's compiler wheels, if the machine has no toolkit.
provide_nvcc() {
  [[ -n $FP8OVERLAP_ARCHS && $python == "$root/.venv/bin/python" ]] || return 0
  [[ -z ${CUDACXX:-}${CUDA_HOME:-}${CUDA_PATH:-} ]] || return 0
  ! command -v nvcc /usr/local/cuda/bin/nvcc >/dev/null || return 0
  CUDA_HOME=$("$python" -c 'import site; print(site.getsitepackages()[0])')/nvidia/cu13
  export CUDA_HOME
  [[ ! -e $CUDA_HOME/lib64 ]] || return 0
  say "installing nvcc"
  local release # That of torch's own CUDA wheels, which share the folder.
  release=$("$python" -m pip freeze | sed -n 's/^cuda-toolkit==\(13\.\)/\1/p')
  pip_install "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart,cublas]==${release:-13.0.*}"
  ln -s lib "$CUDA_HOME/lib64" # nvcc looks for its libraries there.
}

# The interpreter from which .venv is made.
base_python=python3

make_venv() {
  say "installing into $root/.venv"
  "$base_python" -m venv .venv
  python=$root/.venv/bin/python
  if [[ -n $(gpus) ]]; then pip_install 'torch>=2.11'; else pip_install torch==2.13.0; fi
  provide_nvcc
  install_build_requirements
  build_extension
  pip_install --no-build-isolation --editable ".${1:+[$1]}"
}

find_environment() {
  local missing
  if [[ -n ${FP8OVERLAP_PYTHON:-} ]]; then
    python=$(command -v "$FP8OVERLAP_PYTHON") || {
      say "FP8OVERLAP_PYTHON is '$FP8OVERLAP_PYTHON', which is no program. Name a Python interpreter."
      return 1
    }
    [[ $python == /* ]] || python=$PWD/$python
    missing=$(has_all "$python" "$1") || say "$python lacks $missing; going on without."
    return 0
  fi
  for python in "$root/.venv/bin/python" "$(command -v python3)"; do
    if [[ -x $python ]] && has_all "$python" "$1" >/dev/null; then return 0; fi
  done
  python=
}

checksums() { find "$@" -type f -exec cksum {} + 2>/dev/null | sort || true; }

# Goes by content, since copying a checkout to another machine changes its files' times.
build_extension() {
  local inputs
  inputs="$python $FP8OVERLAP_ARCHS ${CUDACXX:-} ${CUDA_HOME:-} ${CUDAFLAGS:-} ${CMAKE_BUILD_TYPE:-}"
  inputs+=" $(checksums CMakeLists.txt setup.py csrc)"
  [[ "$inputs $(checksums fp8overlap/_C.*.so)" != "$(cat build/built 2>/dev/null)" ]] || return 0
  say "building for ${FP8OVERLAP_ARCHS:-the CPU}"
  "$python" setup.py --quiet build_ext --inplace >&2
  echo "$inputs $(checksums fp8overlap/_C.*.so)" >build/built
}

prepare() {
  local extra=${1:-}
  if [[ ! -v FP8OVERLAP_ARCHS ]]; then
    FP8OVERLAP_ARCHS=$(gpus | sort -u | awk '$1 >= 8.9' | paste -sd ';')
  fi
  export FP8OVERLAP_ARCHS
  find_environment "$extra"
  pushd "$root" >/dev/null
  [[ -n $python ]] || make_venv "$extra"
  provide_nvcc
  build_extension
  popd >/dev/null
  export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
}

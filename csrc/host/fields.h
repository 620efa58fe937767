// Structs that can visit their own fields, so that one list serves to declare them, to read them
// from Python and to bind their addresses:
//
//   struct Copy { FO_FIELDS((Matrix, source)(Matrix, target)) };
#pragma once

#include <type_traits>

#define FO_FIELDS(list)                                   \
  FO_EXPAND(FO_DECLARE_A list)                            \
  using HasFields = void;                                 \
  template <typename Visitor>                             \
  void for_each_field([[maybe_unused]] Visitor&& visit) { \
    FO_EXPAND(FO_VISIT_A list)                            \
  }

// A macro cannot call itself, so two take turns along the list. The name that is left over after
// the last pair gets "_END" appended, and vanishes.
#define FO_EXPAND(...) FO_APPEND_END(__VA_ARGS__)
#define FO_APPEND_END(...) __VA_ARGS__##_END
#define FO_DECLARE_A(type, name) \
  type name{};                   \
  FO_DECLARE_B
#define FO_DECLARE_B(type, name) \
  type name{};                   \
  FO_DECLARE_A
#define FO_DECLARE_A_END
#define FO_DECLARE_B_END
#define FO_VISIT_A(type, name) \
  visit(#name, name);          \
  FO_VISIT_B
#define FO_VISIT_B(type, name) \
  visit(#name, name);          \
  FO_VISIT_A
#define FO_VISIT_A_END
#define FO_VISIT_B_END

namespace fp8overlap {

template <typename T, typename = void>
constexpr bool kHasFields = false;
template <typename T>
constexpr bool kHasFields<T, typename T::HasFields> = true;

}  // namespace fp8overlap

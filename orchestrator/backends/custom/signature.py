"""Has the compiler say which types a kernel takes, and holds the user's arguments against them.

Code after the user's file puts a letter for each parameter into the binary. So typedefs, macros and
templates count as the compiler sees them. For a CPU, that code also has the function that we call.
"""

import re
import string
from collections.abc import Sequence

from orchestrator.backends.custom.sources import declared_name
from orchestrator.ops.base import ITEM_BYTES
from orchestrator.ops.custom.arguments import Arguments, plain
from orchestrator.runtime import scalars
from orchestrator.runtime.library import ENTRY
from orchestrator.util.errors import UsageError

_MARK = "kernelsweep takes:"
# As on 64-bit Linux. A type's letter is its place here, and is a capital for a pointer to it.
_TYPES = {"bool": "u1", "char": "i8", "signed char": "i8", "unsigned char": "u8", "short": "i16"}
_TYPES |= {"unsigned short": "u16", "int": "i32", "unsigned": "u32", "long": "i64"}
_TYPES |= {"unsigned long": "u64", "long long": "i64", "unsigned long long": "u64"}
_TYPES |= {"float": "fp32", "double": "fp64"}
_NAMES = dict(zip(string.ascii_lowercase, _TYPES, strict=False))
_ANY_POINTER, _POINTERS, _OTHER = "*", "&", "?"
_START = "".join(f"'{sign}', " for sign in _MARK)


def _letters() -> dict[str, str]:
    pointers = {f"{c}{name}*": k.upper() for k, name in _NAMES.items() for c in ("", "const ")}
    return {name: letter for letter, name in _NAMES.items()} | pointers


def for_c(name: str, parameters: Sequence[str]) -> str:
    """C can't take a function's type apart, so a second function has the same parameters."""
    names = list(map(declared_name, parameters))
    cases = ", ".join(f"{t.replace('bool', '_Bool')}: '{k}'" for t, k in _letters().items())
    pointers = (_POINTERS if re.search(r"\*[^(]*\*", p) else _ANY_POINTER for p in parameters)
    letters = "".join(
        f"KERNELSWEEP_TYPE({n}, '{p}'), " for n, p in zip(names, pointers, strict=True)
    )
    values = ", ".join(f"*(__typeof__({n})*)(kernelsweep_slots + {i})" for i, n in enumerate(names))
    return f"""
#define KERNELSWEEP_TYPE(x, pointer) _Generic(x, {cases}, \\
  default: __builtin_classify_type(x) == __builtin_classify_type("") ? pointer : '{_OTHER}')
static inline void kernelsweep_with({", ".join(["long long* kernelsweep_slots", *parameters])}) {{
  __attribute__((used)) static const char kernelsweep_types[] = {{{_START}{letters}';'}};
  {name}({values});
}}
__attribute__((visibility("default"))) void {ENTRY}(long long* slots) {{
  kernelsweep_with(slots{", 0" * len(names)});
}}
"""


def for_cpp(name: str) -> str:
    return f"""
#include <utility>
{_types_in_cpp("")}
template <class R, class... A, std::size_t... I>
inline void call(R (*kernel)(A...), long long* slots, std::index_sequence<I...>) {{
  kernel(*reinterpret_cast<std::remove_reference_t<A>*>(slots + I)...);
}}
template <class R, class... A> std::index_sequence_for<A...> places(R (*)(A...));
}}
__attribute__((used)) decltype(kernelsweep::types(&{name})) kernelsweep_types;
extern "C" __attribute__((visibility("default"))) void {ENTRY}(long long* kernelsweep_slots) {{
  kernelsweep::call(&{name}, kernelsweep_slots, decltype(kernelsweep::places(&{name}))());
}}
"""


def for_cuda(name: str) -> str:
    variable = f"__device__ decltype(kernelsweep::types(&{name})) kernelsweep_types;"
    return f"\n{_types_in_cpp('__device__ ')}\n}}\n{variable}\n"


def _types_in_cpp(space: str) -> str:
    """It leaves the namespace open."""

    def case(parameter: str, kind: str, letter: str) -> str:
        return f"template <{parameter}> struct Type<{kind}> {{ enum {{ letter = {letter} }}; }};"

    other = f"__is_enum(T) && sizeof(T) == 4 ? '{_letters()['int']}' : '{_OTHER}'"
    lines = [
        "namespace kernelsweep {",
        f"template <class T> struct Type {{ enum {{ letter = {other} }}; }};",
        case("class T", "T*", f"'{_ANY_POINTER}'"),
        case("class T", "T**", f"'{_POINTERS}'"),
        case("class T", "T* __restrict__", "Type<T*>::letter"),
        *(case("", kind, f"'{letter}'") for kind, letter in _letters().items()),
        f"template <class... A> struct Types {{ char text[sizeof...(A) + {len(_MARK) + 1}] =",
        f"  {{{_START}char(Type<A>::letter)..., ';'}}; }};",
        f"template <class R, class... A> {space}Types<A...> types(R (*)(A...));",
    ]
    return "\n".join(lines)


def scalars_for(
    binary: bytes, kernel: str, names: Sequence[str], arguments: Arguments
) -> dict[str, tuple[str, str]]:
    """Each constant's type and value, as a launch has them. `names` are the kernel's, if known."""
    letters = binary.partition(_MARK.encode())[2].partition(b";")[0].decode()
    given, found = arguments.passed, {}
    if len(letters) != len(given):
        own = f" ({', '.join(names)})" * (len(names) == len(letters))
        counts = f"{len(letters)} arguments{own}, and args has {len(given)} ({', '.join(given)})"
        raise UsageError(f"{kernel} takes {counts}")
    if len(names) == len(given) and set(names) == set(given) and tuple(names) != given:
        raise UsageError(f"{kernel} takes {', '.join(names)}, and args should be in that order")
    for place, (name, letter) in enumerate(zip(given, letters, strict=True), start=1):
        try:
            if buffer := arguments.buffer_of(name):
                _require_pointer(letter, arguments.arrays[buffer].type_name)
            else:
                found[name] = _scalar(letter, plain(arguments.constants[name]))
        except ValueError as error:
            shown = arguments.described()[name]
            message = f"{kernel} takes {_shown(letter)} as argument {place}, and {name} is {shown}"
            raise UsageError(message + f": {error}" * bool(str(error))) from None
    return found


def _require_pointer(letter: str, dtype: str) -> None:
    """Integers go by their size. A float that C lacks may go by its bits."""
    if letter == _ANY_POINTER:
        return
    if not letter.isupper():
        raise ValueError
    kind, own = _TYPES[_NAMES[letter.lower()]], {"float32": "fp32", "float64": "fp64"}.get(dtype)
    if kind != own and (own or "fp" in kind or max(8, int(kind[1:])) != 8 * ITEM_BYTES[dtype]):
        raise ValueError


def _scalar(letter: str, value: object) -> tuple[str, str]:
    if value is None and not letter.islower() and letter != _OTHER:
        return "u64", "0"
    if not letter.islower():
        raise ValueError
    kind = _TYPES[_NAMES[letter]]
    if isinstance(value, float) and "fp" not in kind:
        raise ValueError("it should be an integer")
    return kind, repr(scalars.converted(kind, value))


def _shown(letter: str) -> str:
    others = {_ANY_POINTER: "a pointer", _POINTERS: "a pointer to pointers, which can't be passed,"}
    others[_OTHER] = "a struct or a reference, which can't be passed,"
    return others.get(letter) or _NAMES[letter.lower()] + "*" * letter.isupper()

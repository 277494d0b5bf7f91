"""Keys and values in words, for the labels and titles of charts."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath

from orchestrator.engine.result import Row
from orchestrator.masks.groups import MASK_KEYS
from orchestrator.report.curves import grouped, is_number, shared, text_of
from orchestrator.report.text import counted

_NAMES = {
    "backend": {
        "tvm": "TVM",
        "triton": "Triton",
        "numpy": "NumPy",
        "mkl": "MKL",
        "cusparse": "cuSPARSE",
        "cusparselt": "cuSPARSELt",
        "cudnn": "cuDNN",
        "flash": "FlashAttention-4",
    },
    "op": {"spmm": "SpMM", "sddmm": "SDDMM", "masked_matmul": "masked matmul"},
    "device": {"cpu": "CPU", "cuda": "CUDA", "rocm": "ROCm"},
}
# By key, without "op.". Any other key is its own words.
_NOUNS = {
    "backend": "back end",
    "seq_len": "sequence length",
    "head_dim": "head size",
    "kv_heads": "key and value heads",
    "q_len": "queries",
    "kv_len": "keys",
    "m": "M",
    "n": "N",
    "k": "K",
    "in_channels": "input channels",
    "out_channels": "output channels",
    "measure.threads": "threads",
    "mask.sparsity": "sparsity",
    "baseline_name": "baseline",
    "device_model": "device",
}
_AXIS_LABELS = {
    "block": "Block size (elements)",
    "batch": "Batch size",
    "mask.sparsity": "Requested sparsity",
    "speedup": "Speedup (×)",
    "tflops": "Useful compute (TFLOP/s)",
    "gbps": "Useful bandwidth (GB/s)",
    "rel_error": "Relative error",
    "roofline_share": "Share of the roofline",
}
_UNITS = {"us": "µs", "ms": "ms", "s": "s"}
_SHARES = "sparsity", "skipped_work", "roofline_share", "tile_fill", "time_saved"
_OPS_OF_TOKENS = "attention", "sddmm", "softmax", "layernorm"
# Users' code need not use the sizes that every config has.
USUAL_SIZES = "seq_len", "batch", "heads", "head_dim"
_OWN_OPS = "custom", "expr"
_NO_SIZES = "block", "mask_block", "eps", "axes"
_PLAIN_AT_ONE = "batch", "heads", "stride", "dilation", "groups"
_PLANS_WITHOUT_BLOCKS = "csr", "bitmap"


def is_share(key: str) -> bool:
    return key.endswith(_SHARES)


def noun(key: str) -> str:
    key = key.removeprefix("op.")
    return _NOUNS.get(key) or key.replace(".", " ").replace("_", " ").strip()


def axis_label(key: str, rows: Sequence[Row] = ()) -> str:
    if key == "seq_len" and rows and all(row.get("op") in _OPS_OF_TOKENS for row in rows):
        return "Sequence length (tokens)"
    stem, _, unit = key.rpartition("_")
    words = f"{noun(stem)} ({_UNITS[unit]})" if stem and unit in _UNITS else noun(key)
    return _AXIS_LABELS.get(key) or words[:1].upper() + words[1:]


def value_text(key: str, value: object) -> str:
    """For where the key is named already, as on an axis."""
    if is_number(value):
        if is_share(key):
            return f"{100 * value:.8g}%"
        return str(int(value)) if float(value).is_integer() else text_of(value)
    if isinstance(value, list | tuple) and key.endswith("shape"):
        return " × ".join(map(str, value))
    return _NAMES.get(key, {}).get(text := text_of(value), text)


def phrase(key: str, value: object) -> str:
    """It can stand alone, as in a legend."""
    text, name = value_text(key, value), noun(key)
    if value is None:
        return f"without {name}"
    if key in ("backend", "op", "dtype", "device", "device_model"):
        return text
    if key in ("mask", *MASK_KEYS):
        forms = {"none": f"no {name}", "file": f"{name} from a file"}
        return forms.get(text, f"{text} {name}")
    if name in ("threads", "heads") and is_number(value):
        return counted(int(value), name[:-1])
    if name.endswith(("queries", "keys", " channels", " heads")):
        return f"{text} {name}"
    return f"{name} = {text}" if len(name) == 1 else f"{name} {text}"


def phrases(row: Row, keys: Iterable[str]) -> dict[str, str]:
    return {key: phrase(key, row[key]) for key in keys if row.get(key) is not None}


def sizes_of(row: Row) -> Row:
    """Those with which its op really ran, by their keys without "op."."""
    own = {key[3:]: value for key, value in row.items() if key.startswith("op.")}
    return {
        key: value
        for key, value in own.items()
        if is_number(value) or (key == "shape" and isinstance(value, list | tuple))
        if not key.startswith(_NO_SIZES) and not (key in _PLAIN_AT_ONE and value == 1)
        if not (row.get("op") in _OWN_OPS and key in USUAL_SIZES)
    }


def setting(rows: Sequence[Row]) -> list[str]:
    """What all rows have in common, of that which their op uses. The most telling comes first."""
    common = shared(rows, rows[0])
    found = list(phrases(common, ["op"]).values())
    if isinstance(path := common.get("op.path"), str):
        found = [PurePath(path).name]
    if common.get("op.pass", "forward") != "forward":
        found.append(phrase("pass", common["op.pass"]))
    masks = [key for key in ("mask", *MASK_KEYS) if common.get(key) != "none"]
    found += phrases(
        common, [key for group in masks for key in (group, f"{group}.sparsity")]
    ).values()
    if "mask" in masks and any(row.get("plan_used") not in _PLANS_WITHOUT_BLOCKS for row in rows):
        found += _block(rows[0], common)
    found += _sizes({k: v for k, v in sizes_of(rows[0]).items() if f"op.{k}" in common})
    kernel = "op.layout", "backend", "dtype", "device_model", "threads"
    return [*found, *phrases(common, kernel).values()]


def _block(row: Row, common: Row) -> list[str]:
    """An op's own sides take the place of `block`."""
    keys = [key for key in row if key.startswith("op.block_") and row[key] is not None] or ["block"]
    if not all(key in common for key in keys):
        return []
    sides = [value_text(key, common[key]) for key in keys]
    return [f"block {' × '.join(sides if len(set(sides)) > 1 else sides[:1])}"]


def _sizes(sizes: Row) -> list[str]:
    """Equal sides of a product stand together, as in M = N = 64."""
    sides = [{"name": noun(key), "size": sizes[key]} for key in "mnk" if key in sizes]
    equal = [
        " = ".join([*(side["name"] for side in same), value_text("", same[0]["size"])])
        for same in grouped(sides, ["size"])
    ]
    return [*equal, *phrases(sizes, (key for key in sizes if key not in ("m", "n", "k"))).values()]

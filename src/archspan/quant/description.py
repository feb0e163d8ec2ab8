"""How a folder says that it is quantized: `quantization_config` in either flavor, and ModelOpt's own file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import translate
from functools import cached_property
from importlib.metadata import version
from typing import Any

from archspan.config.quantize import Flavor
from archspan.errors import InputError
from archspan.quant.formats import Scheme

Table = dict[str, Any]

FIELD, MODELOPT_FILE = "quantization_config", "hf_quant_config.json"
ALGORITHMS = {
    "NVFP4": Scheme("nvfp4", 16, "static"),
    "W4A16_NVFP4": Scheme("nvfp4", 16, None),
    "FP8": Scheme("fp8", "matrix", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", "row", "dynamic"),
    "W4A16_AWQ": Scheme("int4", 128, None),
}
PACKINGS = {"nvfp4": "nvfp4-pack-quantized", "fp8": "float-quantized", "int4": "pack-quantized"}
NUMBERS = {"nvfp4": ("float", 4), "fp8": ("float", 8), "int4": ("int", 4)}
KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}


@dataclass(frozen=True)
class Quantization:
    scheme: Scheme
    flavor: Flavor
    ignore: tuple[str, ...] = ()  # the modules that stay as they are, in the flavor's own kind of patterns

    def covers(self, module: str) -> bool:
        return not any(pattern.match(module) for pattern in self._ignored)

    @cached_property
    def _ignored(self) -> list[re.Pattern[str]]:
        if self.flavor == "modelopt":
            return [re.compile(rf"{translate(own)}|{re.escape(own)}\.") for own in self.ignore]
        return [re.compile(own[3:] if own.startswith("re:") else rf"{re.escape(own)}\Z") for own in self.ignore]

    def ignoring(self, modules: Iterable[str], roots: Iterable[str]) -> "Quantization":
        """Those modules, and all below the `roots`. Loaders rename modules, so a regex names only a module's end."""
        if self.flavor == "modelopt":
            patterns = [re.sub(r"(?<=\.experts)\..*", "*", module) for module in modules]
            return replace(self, ignore=tuple(dict.fromkeys([*patterns, *(f"*{root}*" for root in roots)])))
        ends = (re.escape(re.sub(r".*\.(?=layers\.|lm_head)", "", module)) for module in modules)
        patterns = [rf"re:(.*\.)?{end}$" for end in ends]
        patterns = ["lm_head", *(re.sub(r"(?<=\.experts\\\.).*", ".*", pattern) for pattern in patterns)]
        return replace(self, ignore=tuple(dict.fromkeys([*patterns, *(rf"re:.*{root}\..*" for root in roots)])))

    def as_field(self) -> Table:
        scheme = self.scheme
        group = {"targets": ["Linear"], "weights": _weights(scheme), "input_activations": _inputs(scheme)}
        common = {"quant_method": self.flavor, "ignore": [*self.ignore], "config_groups": {"group_0": group}}
        common["kv_cache_scheme"] = KV_CACHE if scheme.kv_cache else None  # type: ignore[assignment]
        if self.flavor == "modelopt":
            return common | self._algorithm() | {"producer": _producer()}
        return common | {"format": PACKINGS[scheme.format], "quantization_status": "compressed"}

    def as_modelopt_file(self) -> Table:
        rest = {"kv_cache_quant_algo": "FP8" if self.scheme.kv_cache else None, "exclude_modules": [*self.ignore]}
        rest |= {"has_zero_point": False, "pre_quant_scale": False} if self.scheme.format == "int4" else {}  # type: ignore[dict-item]
        return {"producer": _producer(), "quantization": self._algorithm() | rest}

    def _algorithm(self) -> Table:
        scheme = self.scheme
        for name, known in ALGORITHMS.items():
            if replace(known, group=scheme.group if scheme.format == "int4" else known.group) == replace(
                scheme, kv_cache=False
            ):
                return {"quant_algo": name} | ({"group_size": scheme.group} if scheme.columns > 1 else {})
        raise InputError(
            f"quantize.flavor: ModelOpt's files have no form for {scheme.format} with a scale for each {scheme.group} "
            f"and {scheme.inputs or 'no'} scales for activations. Use compressed-tensors."
        )


def described(field: Any) -> Quantization:
    """Refuses what is not computed here."""
    try:
        if field["quant_method"] == "compressed-tensors":
            return Quantization(_scheme_of_groups(field), "compressed-tensors", tuple(field.get("ignore") or ()))
        _require(field["quant_method"] == "modelopt", f"its quant_method is {field['quant_method']!r}")
        _require(field["quant_algo"] in ALGORITHMS, f"its quant_algo is {field['quant_algo']!r}")
        scheme = replace(ALGORITHMS[field["quant_algo"]], kv_cache=_has_kv_cache(field))
        group = field.get("group_size") or scheme.group if scheme.format == "int4" else scheme.group
        return Quantization(replace(scheme, group=group), "modelopt", tuple(field.get("ignore") or ()))
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"model.config.{FIELD} is incomplete ({error!r}). Copy the model again.") from None


def field_of_modelopt_file(content: Table) -> Table:
    """Older ModelOpt folders have that file alone."""
    own = content.get("quantization", {})
    cache = own.get("kv_cache_quant_algo")
    rest = {"ignore": own.get("exclude_modules"), "kv_cache_scheme": KV_CACHE if cache == "FP8" else cache}
    return {"quant_method": "modelopt", "quant_algo": own.get("quant_algo"), "group_size": own.get("group_size")} | rest


def _scheme_of_groups(field: Table) -> Scheme:
    groups = list(field["config_groups"].values())
    _require(len(groups) == 1 and groups[0]["targets"] == ["Linear"], "it has not one scheme for all Linear layers")
    _require(field.get("quantization_status") == "compressed", "its weights are not compressed")
    for other in ("transform_config", "sparsity_config"):
        _require(not field.get(other), f"it has a {other}")
    weights, inputs = groups[0]["weights"], groups[0].get("input_activations")
    _require(not groups[0].get("output_activations"), "it quantizes outputs")
    _require(weights.get("actorder") not in (True, "group", "dynamic"), "its groups are of scattered columns")
    size = weights.get("group_size") or 1
    schemes = [Scheme("int4", size, None), Scheme("nvfp4", 16, "static"), Scheme("nvfp4", 16, None)]
    schemes += [Scheme("fp8", group, own) for group in ("row", "matrix") for own in ("static", "dynamic", None)]
    fitting = [own for own in schemes if _agree(_weights(own), weights) and _agree(_inputs(own), inputs)]
    _require(bool(fitting), f"its weights are {_summary(weights)}, and its activations {_summary(inputs)}")
    return replace(fitting[0], kv_cache=_has_kv_cache(field))


def _has_kv_cache(field: Table) -> bool:
    cache = field.get("kv_cache_scheme")
    _require(not cache or (isinstance(cache, dict) and _agree(KV_CACHE, KV_CACHE | cache)), f"its KV cache is {cache}")
    return bool(cache)


def _weights(scheme: Scheme) -> Table:
    kind, bits = NUMBERS[scheme.format]
    table = {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": False}
    if scheme.two_level:
        return table | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
    if isinstance(scheme.group, int):
        return table | {"strategy": "group", "group_size": scheme.group}
    return table | {"strategy": "channel" if scheme.group == "row" else "tensor"}


def _inputs(scheme: Scheme) -> Table | None:
    if scheme.inputs is None:
        return None
    if scheme.two_level:
        return _weights(scheme) | {"dynamic": "local"}
    dynamic = scheme.inputs == "dynamic"
    return _weights(scheme) | {"dynamic": dynamic, "strategy": "token" if dynamic else "tensor"}


def _agree(ours: Table | None, theirs: Table | None) -> bool:
    if not ours or not theirs:
        return not ours and not theirs
    return all(theirs.get(key) == value for key, value in ours.items() if key != "scale_dtype")


def _summary(table: Table | None) -> str:
    if not table:
        return "unquantized"
    return f"{'' if table.get('symmetric') else 'a'}symmetric {table['type']}{table['num_bits']} by {table['strategy']}"


def _producer() -> Table:
    """vLLM goes by this name."""
    return {"name": "modelopt", "version": "0.49.0", "written_by": f"archspan {version('archspan')}"}


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise InputError(
            f"model.config.{FIELD}: {problem}. NVFP4, FP8 and symmetric INT4 are read, from compressed-tensors or "
            "ModelOpt. Start from the unquantized model."
        )

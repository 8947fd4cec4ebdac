"""From `BuildOptions` to TensorRT's builder configuration."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantkit.engine.build.options import BuildOptions, capability_names, size_in_bytes, split_names
from quantkit.engine.library import tensorrt
from quantkit.engine.run.device import open_device
from quantkit.errors import QuantkitError
from quantkit.files import PathLike


def make_config(builder: Any, options: BuildOptions) -> Any:
    trt, config = tensorrt(), builder.create_builder_config()
    config.profiling_verbosity = trt.module.ProfilingVerbosity.DETAILED  # for profile and view
    if options.workspace is not None:
        pool = trt.module.MemoryPoolType.WORKSPACE
        config.set_memory_pool_limit(pool, size_in_bytes(options.workspace))
    if trt.portable and (options.refit or options.timing_cache):
        _require_gpu("--refit" if options.refit else "--timing-cache")
    if options.refit:
        config.set_flag(trt.member("BuilderFlag", "REFIT", "--refit"))
    if options.optimization_level is not None:
        if not hasattr(config, "builder_optimization_level"):
            raise QuantkitError(f"{trt.name} does not have --optimization-level. Leave it out.")
        config.builder_optimization_level = options.optimization_level
    for feature in split_names(options.preview):
        member = trt.member("PreviewFeature", feature.lstrip("+-"), "--preview")
        config.set_preview_feature(member, not feature.startswith("-"))
    if options.tactic_sources is not None:
        _set_tactic_sources(config, split_names(options.tactic_sources))
    if options.dla_core is not None:
        _use_dla(builder, config, options.dla_core, options.gpu_fallback)
    if options.compute_capabilities:
        _set_compute_capabilities(config, options.compute_capabilities)
    return config


def load_timing_cache(config: Any, path: PathLike) -> Any:
    """Attach the cache in `path`, or a new one. It must outlive the build."""
    trt = tensorrt()
    trt.log.errors.clear()
    content = Path(path).read_bytes() if Path(path).exists() else b""
    cache, empty = config.create_timing_cache(content), config.create_timing_cache(b"")
    # 8.5 answers any other file with an empty cache, which would then be saved over that file.
    ignored = cache is None or (
        content and content != bytes(cache.serialize()) == bytes(empty.serialize())
    )
    if ignored or not config.set_timing_cache(cache, False):
        raise trt.failure(
            f"{path} is not a timing cache for this GPU and {trt.name}",
            "Delete it, or name another file.",
        )
    return cache


def _require_gpu(option: str) -> None:
    """TensorRT-RTX builds on a CPU, but with these options it fails obscurely or crashes."""
    try:
        open_device()
    except QuantkitError as error:
        raise QuantkitError(f"{tensorrt().name} needs a GPU for {option}. {error}") from None


def _set_tactic_sources(config: Any, names: list[str]) -> None:
    """Plain names are the whole list. As in trtexec, +NAME and -NAME change the default."""
    trt = tensorrt()
    mask = config.get_tactic_sources() if names and names[0][0] in "+-" else 0
    for name in names:
        bit = 1 << int(trt.member("TacticSource", name.lstrip("+-"), "--tactic-sources"))
        mask = mask & ~bit if name.startswith("-") else mask | bit
    if not config.set_tactic_sources(mask):
        raise trt.failure(f"{trt.name} refuses these tactic sources", "Leave the option out.")


def _set_compute_capabilities(config: Any, names: Sequence[str]) -> None:
    """Each is spelt as 7.5, 75 or sm_75, or is `current`."""
    trt, option = tensorrt(), "--compute-capability"
    if not trt.portable:
        raise QuantkitError(
            f"{option} is for TensorRT-RTX. {trt.name} builds for the GPU that it runs on."
        )
    keys = capability_names(names)
    members = [trt.member("ComputeCapability", key, option) for key in keys]
    if "CURRENT" in keys:
        _require_gpu(f"{option} current")
    config.num_compute_capabilities = len(members)
    if not all(config.set_compute_capability(x, index) for index, x in enumerate(members)):
        raise trt.failure(f"{trt.name} refuses {option} {','.join(names)}", "Give 7.5 or 8.6,8.9.")


def _use_dla(builder: Any, config: Any, core: int, gpu_fallback: bool) -> None:
    trt = tensorrt()
    cores = builder.num_DLA_cores if trt.has_dla else 0
    if not 0 <= core < cores:
        raise QuantkitError(
            f"--dla-core {core}: {trt.name} finds {cores} DLA cores here, numbered from 0. "
            "Only Jetson and DRIVE modules have them, and TensorRT 10.8 to 11.3 cannot use them. "
            "For a command to run on a board, add --trtexec VERSION."
        )
    config.default_device_type = trt.module.DeviceType.DLA
    config.DLA_core = core
    if gpu_fallback:
        config.set_flag(trt.module.BuilderFlag.GPU_FALLBACK)

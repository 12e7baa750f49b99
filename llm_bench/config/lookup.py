"""Where config files are looked for, and the errors for a name that leads to none or to two."""

from __future__ import annotations

from pathlib import Path

from llm_bench.errors import UsageError

PACKAGED = Path(__file__).parent.parent / "conf"


def check_config_name(config_name: str, config_dir: str | Path | None) -> None:
    file = Path(config_name.removesuffix(".yaml").removesuffix(".yml") + ".yaml")
    other_spelling = Path(config_dir or "", file.with_suffix(".yml"))
    has_yaml = Path(config_dir or "", file).is_file() or (PACKAGED / file).is_file()
    if config_name.endswith(".yml") or (other_spelling.is_file() and not has_yaml):
        flags = f"--config-dir {other_spelling.parent} --config-name {file.stem}"
        raise UsageError(f"Hydra reads only .yaml files. Rename {other_spelling} to {file.name}, and use {flags}")
    is_packaged = not file.is_absolute() and (PACKAGED / file).is_file()
    if file.is_absolute() or (file.is_file() and not config_dir and not is_packaged):
        raise UsageError(f"--config-name takes no path. Use --config-dir {file.parent} --config-name {file.stem}")
    if config_dir is not None and not Path(config_dir).is_dir():
        raise UsageError(f"--config-dir {config_dir} is not a folder")
    own = Path(config_dir, file) if config_dir and Path(config_dir, file).is_file() else None
    if not is_packaged and own is None:
        packaged = ", ".join(sorted(path.stem for path in PACKAGED.glob("*.yaml")))
        where = f"{config_dir} or the package" if config_dir else "the package"
        raise UsageError(f"no config {file} is in {where} ({packaged}). Name your folder with --config-dir.")
    if is_packaged and own is not None and own.resolve() != (PACKAGED / file).resolve():
        raise UsageError(f"{own} would be hidden by the packaged config {file.stem}. Rename it.")

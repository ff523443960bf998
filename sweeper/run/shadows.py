"""In a checkout, our kernels/, models/ and conf/ would shadow other packages, such as Hugging Face's."""

import sys
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

_OURS = ("conf", "kernels", "models")


class _Finder(FileFinder):
    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return None if fullname in _OURS else super().find_spec(fullname, target)


def hide_top_level_folders() -> None:
    """They stay importable under their real names, `sweeper.kernels` and so on."""
    kernels = (Path(__file__).parents[1] / "kernels").resolve()
    for entry in sys.path:
        if (Path(entry) / "kernels").resolve() == kernels:
            sys.path_importer_cache[entry or str(Path.cwd())] = _Finder(
                entry, (SourceFileLoader, SOURCE_SUFFIXES)
            )

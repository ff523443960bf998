"""Proton's scope markers. They compile to nothing unless its instrumentation is on."""

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:  # the interpreter does not know Proton's builtins

    @triton.jit
    def enter_scope(name: tl.constexpr) -> None:
        pass

    exit_scope = enter_scope
else:
    from triton.profiler.language import enter_scope, exit_scope  # type: ignore[no-redef]

__all__ = ["enter_scope", "exit_scope"]

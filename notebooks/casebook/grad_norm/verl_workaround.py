"""Runs the workaround that the reporter of case 4 put into verl, as released."""

import ast
import functools

from devsafe import lab

LOCATION = RELEASE, FILE, NAME = "verl==0.6.0", "verl/__init__.py", "_sync_all_patch"


@functools.cache
def apply() -> None:
    """Execute the `if` statement that holds it. Importing verl would need torch_npu and much else."""
    import tensordict
    from packaging.version import parse

    path = lab.release_folder(RELEASE) / FILE
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.If) and NAME in [getattr(child, "name", None) for child in node.body]:
            code = compile(ast.Module([node], type_ignores=[]), path, "exec")
            exec(code, {"tensordict": tensordict, "parse_version": parse})
            return
    raise LookupError(f"{FILE} of {RELEASE} does not define {NAME}.")

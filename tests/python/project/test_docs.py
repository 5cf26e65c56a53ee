"""The manual's examples and the demo run, its links lead somewhere, and its reference is whole."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
import textwrap

import pytest

import tensorkeep as tk
from support import ROOT, command_output, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = [page for page in PAGES if page.parent != ROOT or page.name == "README.md"]
PLUGINS = ["dcp", "flyte", "flyte2", "lightning", "mlflow", "transformers"]
# Users receive these, or annotate with them, so the reference gives no constructor.
NOT_CONSTRUCTED = (tk.Error, tk.Opaque, tk.StateDict, tk.TensorFile)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def run(script, folder):
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them: in lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(examples_of, MANUAL)), ids=name_of)
def test_a_pages_examples(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples_of(page)))
    run(script, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def reference_section(heading):
    page = (ROOT / "docs" / "reference.md").read_text()
    return page.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def has_name(section, name):
    """In code or in a signature, since a word of the prose does not document a name."""
    code = " ".join(re.findall(r"```.*?```|`.*?`", section, re.DOTALL))
    return name in re.findall(r"\w+", code)


def has_signature(section, name, function):
    parameters = set(inspect.signature(function).parameters) - {"self"}
    listed = re.findall(rf"\b{name}\(([^)]*)\)", section.replace("=()", ""))
    return any(parameters <= set(re.findall(r"\w+", signature)) for signature in listed)


def attributes_set_by(method):
    method = inspect.unwrap(method)
    if not method.__code__.co_filename.endswith(".py"):  # A dataclass generated it.
        return set()
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method))))
    targets = [n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    return {target.attr for target in targets if ast.unparse(target.value) == "self"}


def own_members(cls):
    """Its public methods and attributes, less those that implement a framework's interface."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tensorkeep")]
    names = set()
    for base in ours:
        methods = filter(inspect.isfunction, vars(base).values())
        names.update(vars(base), *map(attributes_set_by, methods))
    theirs = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    return sorted(name for name in names - theirs if not name.startswith("_"))


def undocumented(module_name):
    """The public names that the module's section lacks, or lists without all their parameters."""
    module, section = importlib.import_module(module_name), reference_section(f"`{module_name}`")
    for name in module.__all__:
        value = getattr(module, name)
        names = {name: value}
        if inspect.isclass(value):
            names |= {member: getattr(value, member, None) for member in own_members(value)}
        for one, target in names.items():
            is_made = inspect.isclass(target) and not issubclass(target, NOT_CONSTRUCTED)
            is_called = is_made or inspect.isfunction(target)
            if not has_name(section, one):
                yield one
            # An alias has its signature under the name of what it stands for.
            elif is_called and not has_signature(section, target.__name__, target):
                yield f"{one}{inspect.signature(target)}"


@pytest.mark.parametrize("module", ["tensorkeep", *(f"tensorkeep.{name}" for name in PLUGINS)])
def test_the_reference_has_every_name_and_parameter(module):
    # In a process of its own, because importing a plugin changes its framework.
    script = "import sys, test_docs; print(list(test_docs.undocumented(sys.argv[1])))"
    assert run_python(script, module).splitlines()[-1] == "[]"


def test_the_reference_has_every_command_and_option():
    section, usage = reference_section("The command"), command_output("--help")
    commands = re.findall(r"^ +(\w+)  ", usage.lower().split("subcommands:")[1], re.MULTILINE)
    assert "show" in commands
    assert [name for name in commands if f"\ntensorkeep {name} " not in section] == []

    usage += "".join(command_output(name, "--help") for name in commands)
    option = r"(?<![\w-])--?[a-z][a-z-]*"
    assert set(re.findall(option, usage)) - set(re.findall(option, section)) == set()


def test_demo(tmp_path):
    assert run(ROOT / "examples" / "demo.py", tmp_path).endswith("from models:/circle/1.\n")

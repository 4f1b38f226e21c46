"""What each cell of a history uses, defines and may change, by its source and by what it was seen to assign."""

import ast
import builtins
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from workbench.source import variables
from workbench.source.code import Function, parse
from workbench.trace.records import Source

_SETTING_MAGIC = re.compile(r"^\s*%(cd|env|run)\b", re.MULTILINE)
_SETTING_CALL = re.compile(
    r"(.*\.)?(\w*seed\w*|set_default_\w+|set_num_threads|set_grad_enabled|chdir|putenv|load_dotenv"
    r"|environ\.(update|setdefault|pop))|sys\.path\.\w+"
)
_CALLS_THAT_CHANGE_NOTHING = {
    *("print", "display", "len", "type", "repr", "str", "help", "isinstance", "range", "int", "float", "sum"),
    *("item", "size", "numel", "parameters", "named_parameters", "state_dict", "mean", "min", "max"),
    *("plot", "show", "imshow", "save"),
}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_ALWAYS_BINDING = (ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)


@dataclass
class Effects:
    source: Source
    has_global_setting: bool
    needs: set[str] = field(default_factory=set)
    """The names that it reads before it defines them, with those that the functions which it uses look up."""
    defines: set[str] = field(default_factory=set)
    always_defines: set[str] = field(default_factory=set)
    """Those that no condition or loop guards."""
    imports: set[str] = field(default_factory=set)
    constants: set[str] = field(default_factory=set)
    """The names that it gives to numbers and strings."""
    made_from: dict[str, set[str]] = field(default_factory=dict)
    """For each name that it defines, those that were read to make the value."""
    may_change: set[str] = field(default_factory=set)
    """The names whose objects it may change."""


def effects_of(history: Sequence[Source], seen_bound: Mapping[int, frozenset[str]]) -> list[Effects]:
    """Return the effects of each cell. `seen_bound` has the names that those which were watched really assigned."""
    namespace = _Namespace()
    return [namespace.run(cell, seen_bound.get(cell.cell or 0, frozenset())) for cell in history]


class _Namespace:
    """What is known of the notebook's names after the cells that have been read so far."""

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._constants: set[str] = set()
        """The names of things that using them does not change: imports, functions, classes, numbers and strings."""
        self._looks_up: dict[str, set[str]] = {}
        """For a function or a class, and for what was made with one, the global names that its code reads."""
        self._assigns: dict[str, set[str]] = {}
        """For the same, the names that its code declares `global`."""
        self._made_from: dict[str, set[str]] = {}
        """An object may hold or be a part of those that it was made from, as an optimizer holds a model's weights."""

    def run(self, cell: Source, seen_bound: frozenset[str]) -> Effects:
        tree = parse(cell.text)
        has_setting = _SETTING_MAGIC.search(cell.text) is not None or any(map(_is_global_setting, ast.walk(tree)))
        effects = Effects(cell, has_setting)
        for statement in tree.body:
            if isinstance(statement, _Definition):
                self._define(statement, effects)
            else:
                self._execute(statement, effects)
        if unexplained := seen_bound - effects.defines:
            # Its source hides what it does, so any word in it may be a name that it has used.
            effects.defines |= unexplained
            effects.needs |= closure(re.findall(r"[^\W\d]\w*", cell.text), self._looks_up) - effects.always_defines
            self._constants -= unexplained
        return effects

    def _define(self, definition: _Definition, effects: Effects) -> None:
        name = definition.name
        effects.made_from[name] = variables.reads(*_evaluated_at_once(definition))
        effects.needs |= effects.made_from[name] - effects.always_defines
        effects.defines.add(name)
        effects.always_defines.add(name)
        self._constants.add(name)
        self._made_from[name] = set()
        self._looks_up[name] = _globals_read(definition)
        self._assigns[name] = _declared_global(definition)

    def _execute(self, statement: ast.stmt, effects: Effects) -> None:
        read = variables.reads(statement)
        used = closure(read, self._looks_up)
        imported = _imported(statement)
        bound = variables.binds(statement) | _defined_within(statement)
        assigned_by_calls = {name for function in used for name in self._assigns.get(function, ())}
        effects.needs |= used - effects.always_defines
        effects.defines |= bound | imported | assigned_by_calls
        effects.imports |= imported
        if isinstance(statement, _ALWAYS_BINDING):
            effects.always_defines |= bound | imported

        self._modules = (self._modules - bound) | imported
        self._constants = (self._constants - bound) | imported
        if isinstance(statement, ast.Assign) and all(map(_is_constant, ast.walk(statement.value))):
            self._constants |= bound
            effects.constants |= bound
        has_code = any(isinstance(node, (ast.Lambda, _Definition)) for node in ast.walk(statement))
        for name in bound:
            effects.made_from.setdefault(name, set()).update(used - {name})
            self._made_from[name] = read - self._constants - {name}
            self._looks_up[name] = read if has_code else used - read
        for node in ast.walk(statement):
            effects.may_change |= self._changed_by(node)

    def _changed_by(self, node: ast.AST) -> set[str]:
        """Return the names whose objects a piece of code may change, as `net.train()` may change `net`."""
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            owner = variables.root(node)
            return {owner} | self._objects({owner})
        if isinstance(node, ast.AugAssign):
            return self._objects({variables.root(node.target)})
        if isinstance(node, ast.Call) and variables.called(node) not in _CALLS_THAT_CHANGE_NOTHING:
            is_imported = variables.root(node) in self._modules
            if not is_imported or _may_change_its_arguments(node):
                return self._objects(closure(variables.reads(node), self._looks_up))
        return set()

    def _objects(self, names: set[str]) -> set[str]:
        objects = closure(names, self._made_from) - self._constants
        return {name for name in objects if name in self._made_from or name not in vars(builtins)}


def _is_global_setting(node: ast.AST) -> bool:
    """Return whether a piece of code changes something that any later cell may depend on without naming it."""
    match node:
        case ast.Expr(value=ast.Call(func=function)):
            return _SETTING_CALL.fullmatch(ast.unparse(function)) is not None
        case ast.Subscript(value=whole, ctx=ast.Store() | ast.Del()):
            return ast.unparse(whole).endswith(("environ", "sys.path"))
        case ast.Attribute(attr="path", value=ast.Name(id="sys"), ctx=ast.Store()) | ast.alias(name="*"):
            return True
    return False


def _may_change_its_arguments(call: ast.Call) -> bool:
    """Of imported functions, any may, except for torch's and NumPy's: those have a mark if they work in place."""
    if variables.root(call) not in ("torch", "np", "numpy"):
        return True
    name = variables.called(call)
    return name.endswith("_") or name in ("backward", "shuffle") or variables.keyword(call, "out") is not None


def closure(names: Iterable[str], related: Mapping[str, set[str]]) -> set[str]:
    """Return the names with all that are related to them, directly or through others."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in found:
            found.add(name)
            waiting += related.get(name, ())
    return found


def _is_constant(node: ast.AST) -> bool:
    return isinstance(node, (ast.Constant, ast.Tuple, ast.UnaryOp, ast.BinOp, ast.operator, ast.unaryop, ast.Load))


def _imported(statement: ast.stmt) -> set[str]:
    aliases = [node for node in ast.walk(statement) if isinstance(node, ast.alias)]
    return {(alias.asname or alias.name).partition(".")[0] for alias in aliases}


def _defined_within(statement: ast.stmt) -> set[str]:
    return {node.name for node in ast.walk(statement) if isinstance(node, _Definition)}


def _declared_global(definition: _Definition) -> set[str]:
    return {name for node in ast.walk(definition) if isinstance(node, ast.Global) for name in node.names}


def _globals_read(definition: _Definition) -> set[str]:
    if isinstance(definition, ast.ClassDef):
        methods = [node for node in definition.body if isinstance(node, _Definition)]
        return variables.reads(*definition.bases).union(*map(_globals_read, methods))
    parameters = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
    own = (variables.binds(definition) | parameters) - _declared_global(definition)
    return variables.reads(definition) - own


def _evaluated_at_once(definition: ast.AST) -> list[ast.AST]:
    """Return the parts of a definition that run when it is made: all but the bodies of its functions."""
    if isinstance(definition, Function):
        return [*definition.decorator_list, definition.args, *filter(None, [definition.returns])]
    if isinstance(definition, ast.ClassDef):
        members = [part for member in definition.body for part in _evaluated_at_once(member)]
        return [*definition.decorator_list, *definition.bases, *definition.keywords, *members]
    return [definition]

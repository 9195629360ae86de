"""What gin forgets: each statement that it parsed, with its place.

Gin has no hook for this, so `install` wraps its parser and adds a file reader. That is why this module uses
gin's private names, and why gin's version is pinned.
"""

import logging
import os
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import gin
from gin import config as internals
from gin import config_parser

from funnel_bo._support.storage import PathLike
from funnel_bo.tuning.secrets import redacted

logger = logging.getLogger(__name__)
Key = tuple[str, str, str]  # a scope, a configurable's full name, and a parameter
MACRO = "gin.macro"
HYPERPARAMETER = "funnel_bo.hyperparameter"
TUNER = "funnel_bo.tune_hyperparameters"
STOPPER = "funnel_bo.LCModelStopper"
_MISTAKES = (
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    SyntaxError,
    SystemExit,
    TypeError,
    ValueError,
    tokenize.TokenError,
)


@dataclass(frozen=True, eq=False)
class Statement:
    key: Key
    value: Any
    place: str
    files: tuple[IO[str], ...] = ()  # the chain of includes that led to it

    def __str__(self) -> str:
        return f"{self.place}: " + redacted(f"{name_of(self.key)} = {self.value!r}")

    def includes(self, other: "Statement") -> bool:
        return 0 < len(self.files) < len(other.files) and other.files[: len(self.files)] == self.files


_parsed: dict[Key, list[Statement]] = {}
_tuned: dict[Key, tuple[dict[str, Any], Any]] = {}  # the tuner's own bindings: gin's table, and the value in it
_open_files: list[IO[str]] = []


def name_of(key: Key) -> str:
    scope, selector, parameter = key
    if selector == MACRO:
        return scope
    return f"{scope}{'/' if scope else ''}{internals._REGISTRY.minimal_selector(selector)}.{parameter}"


def checked_key(scope: str, selector: str, parameter: str) -> Key:
    """Raises ``ValueError`` unless the configurable takes this parameter."""
    return internals.ParsedBindingKey.parse((scope, selector, parameter)).scope_selector_arg


def bound() -> dict[Key, Any]:
    return {(*owner, name): value for owner, table in internals._CONFIG.items() for name, value in table.items()}


def statements_of(key: Key) -> list[Statement]:
    """The user's statements about one key, the strongest last: a file beats earlier files and those it includes."""
    table = internals._CONFIG.get(key[:2], {})
    said = _parsed.get(key, [])
    if key[2] not in table or (key in _tuned and _tuned[key][0] is table and _tuned[key][1] is table[key[2]]):
        return []
    if not any(statement.value is table[key[2]] for statement in said):
        said = [*said, Statement(key, table[key[2]], "gin.bind_parameter")]
    ranked: list[Statement] = []
    for statement in said:
        above = (index for index, earlier in enumerate(ranked) if earlier.includes(statement))
        ranked.insert(next(above, len(ranked)), statement)
    return ranked


def settle() -> None:
    """Bind each key's strongest statement, where gin kept the last."""
    for key, value in bound().items():
        if (said := statements_of(key)) and said[-1].value is not value:
            logger.info("%s", redacted(f"{said[-1]}, rather than the included {value!r}"))
            internals._CONFIG[key[:2]][key[2]] = said[-1].value


def bind_tuned(values: dict[Key, Any]) -> None:
    """Bind values that a later run may tune again."""
    with gin.unlock_config():
        for key, value in values.items():
            gin.bind_parameter(key, value)
            _tuned[key] = (internals._CONFIG[key[:2]], value)


def _macros_in(values: Iterable[Any]) -> set[Key]:
    references = internals.iterate_references(list(values))
    return {("/".join(each.scopes), MACRO, "value") for each in references if each.configurable.selector == MACRO}


def programs_bindings() -> dict[Key, Any]:
    """All but the tuner's own. A macro that only names the checkpoint is the tuner's too: it may hold a password."""
    bindings = bound()
    checkpoints = [key for key in bindings if key[1:] == (TUNER, "checkpoint")]
    private = _macros_in(map(bindings.pop, checkpoints)) - _macros_in(bindings.values())
    ours = (HYPERPARAMETER, TUNER, STOPPER)
    return {key: value for key, value in bindings.items() if key[1] not in ours and key not in private}


def programs_text() -> str:
    return config_text(programs_bindings())


def config_text(bindings: dict[Key, Any]) -> str:
    """As a gin file."""
    tables: dict[tuple[str, str], dict[str, Any]] = {}
    for key, value in bindings.items():
        tables.setdefault(key[:2], {})[key[2]] = value
    lines = internals._config_str(tables, 120).splitlines()
    return "\n".join(line for line in lines if not line.startswith("# ")).strip() + "\n"


def resolved(value: Any, through: tuple[str, ...] = ()) -> Any:
    """The value with macros and constants replaced, and NumPy scalars as Python's. References stay."""
    if isinstance(value, (list, tuple)):
        items = [resolved(item, through) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: resolved(item, through) for name, item in value.items()}
    if isinstance(value, internals._UnknownConfigurableReference):
        raise ValueError(f"nothing called @{value.selector} is configurable")
    if is_reference(value) and value.evaluate:
        name = "/".join(value.scopes)
        if value.configurable.selector == MACRO:
            if name in through or not (said := statements_of((name, MACRO, "value"))):
                raise ValueError(f"the macro %{name} is {'defined by itself' if name in through else 'not defined'}")
            return resolved(said[-1].value, (*through, name))
        if value.configurable.selector == "gin.constant":
            constant = resolved(internals._CONSTANTS[name], through)
            if constant is gin.REQUIRED:
                raise ValueError("a value is required")
            return constant if internals._is_literally_representable(constant) else value
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def is_reference(value: Any) -> bool:
    return isinstance(value, internals.ConfigurableReference)


def modules_in_use() -> set[str]:
    """The modules that define the configurables which have bindings."""
    return {internals._REGISTRY[key[1]].wrapped.__module__ for key in bound()}


def read_config(files: Iterable[PathLike] = (), bindings: Iterable[str] = ()) -> None:
    """Parse gin files and then single statements. A mistake is a ``ValueError`` that names its place."""
    for source, parse in [*((file, gin.parse_config_file) for file in files), *((b, _parse_one) for b in bindings)]:
        try:
            with warnings.catch_warnings():  # gin.torch registers classes that torch has deprecated
                warnings.filterwarnings("ignore", category=FutureWarning, module="gin")
                parse(os.fspath(source))
        except _MISTAKES as error:
            message = _complaint(source, error)
            # The cause's own message would show what is hidden here.
            raise ValueError(message) from (None if "***" in message else error)
    settle()


def _complaint(source: PathLike, error: BaseException) -> str:
    source = redacted(source)
    if isinstance(error, SystemExit):
        return f"{source}: a module that it imports called sys.exit({error}); guard that with `__name__ == '__main__'`"
    if not isinstance(error, SyntaxError):
        return f"{source}: {redacted(error)}"
    if error.filename:
        return f"{error.filename}, line {error.lineno}: {redacted((error.text or '').strip())}: {error.msg}"
    return f"{source}: {error.msg} Text needs its own quotes, inside the shell's."


def _parse_one(binding: str) -> None:
    gin.parse_config(binding.strip())


def _beside_or_here(name: str) -> str:
    if not _open_files:
        return name
    parent = Path(_open_files[-1].name)
    beside = parent.parent / name
    # A file may include its namesake from the working folder.
    return str(beside) if beside.is_file() and not (beside.samefile(parent) and os.path.isfile(name)) else name


@contextmanager
def _read(name: str) -> Iterator[IO[str]]:
    path = _beside_or_here(name)
    if any(os.path.samefile(path, file.name) for file in _open_files):
        raise ValueError("these files include each other: " + " -> ".join([*(f.name for f in _open_files), path]))
    with open(path, encoding="utf-8-sig") as file:
        _open_files.append(file)
        try:
            yield file
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        finally:
            _open_files.pop()


def _record(statement: config_parser.BindingStatement) -> None:
    scope, selector, parameter, value, location = statement
    try:
        key = (
            checked_key(scope, selector, parameter)
            if parameter
            else (f"{scope}/{selector}".lstrip("/"), MACRO, "value")
        )
    except (ValueError, KeyError, NameError, AttributeError):
        return  # gin reports it next, or skips it if it was told to
    place = f"{location.filename}, line {location.line_num}" if location.filename else "binding"
    # Earlier statements count only while they are bound, so that gin.clear_config forgets them too.
    earlier = _parsed.get(key, []) if statements_of(key) else []
    _parsed[key] = [*earlier, Statement(key, value, place, tuple(_open_files))]
    _tuned.pop(key, None)


def install() -> None:
    parse_statement = config_parser.ConfigParser.parse_statement

    def parse_and_record(parser: config_parser.ConfigParser) -> Any:
        statement = parse_statement(parser)
        if isinstance(statement, config_parser.BindingStatement):
            _record(statement)
        return statement

    config_parser.ConfigParser.parse_statement = parse_and_record
    internals._FILE_READERS.insert(0, (_read, lambda name: os.path.isfile(_beside_or_here(name))))

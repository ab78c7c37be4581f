"""A guarded task as the rules see it: its parameters, its key and its policy."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any, NamedTuple

from ..base.text import describe
from ..errors import InvalidCall, InvalidKey, KeyConflict, SetupError
from .fingerprint import Simplify, canonical, fingerprint
from .keys import KeyTemplate, valid_key
from .options import Options

Arguments = dict[str, Any]
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Identity(NamedTuple):
    key: str
    fingerprint: str
    concurrency_key: str | None


class Definition:
    def __init__(
        self, name: str, signature: inspect.Signature, given: Mapping[str, Any], simplify: Simplify
    ) -> None:
        self.name = name
        self._signature = signature
        self._simplify = simplify
        parameters = signature.parameters.values()
        self._named = [p.name for p in parameters if p.kind not in _VARIADIC]
        self._all_positional = all(p.kind <= Parameter.POSITIONAL_OR_KEYWORD for p in parameters)
        self._extra_keywords = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self._defaults = self._canonical_defaults()

        options = Options(name, given)
        self.policy = options.policy()
        self.batch = 1 if options["batch"] is None else options.count("batch")
        self.catch_up = options.count("catch_up")
        self.not_applied_on = options.error_types("not_applied_on")
        self._ignored = self._ignored_names(options)
        self._key = self._key_maker(options, "key")
        self._concurrency_key = self._key_maker(options, "concurrency_key")
        if self._concurrency_key:  # in one message, they would run in a row and hold up other keys
            self.batch = 1
        reconcile = options.function("reconcile")
        self._reconcile = reconcile and self._caller(reconcile, "reconcile")

    @property
    def has_key(self) -> bool:
        return self._key is not None

    @property
    def has_concurrency_key(self) -> bool:
        return self._concurrency_key is not None

    @property
    def is_gated(self) -> bool:
        """Whether something besides its key decides when an operation may start."""
        return self.policy.review or self.has_concurrency_key

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Every parameter's value, defaults included."""
        if self._all_positional and not kwargs and len(args) == len(self._named):
            return dict(zip(self._named, args, strict=True))
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidCall(
                f"The arguments do not fit {self.name}{self._signature}: {error}."
            ) from None
        bound.apply_defaults()
        return bound.arguments

    def leaves_open(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the task has this parameter, and the call gives it no value."""
        try:
            given = self._signature.bind_partial(*args, **kwargs).arguments
        except TypeError:
            return False
        return name in self._named and name not in given

    def identify(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], given_key: object, task_id: str
    ) -> Identity:
        arguments = self.bind(args, kwargs)
        return Identity(
            self._key_of(arguments, given_key, task_id),
            fingerprint(self.name, self._compared(arguments)),
            valid_key(self._concurrency_key(arguments)) if self._concurrency_key else None,
        )

    def key_of(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], given_key: object, task_id: str
    ) -> str:
        return self._key_of(self.bind(args, kwargs), given_key, task_id)

    def fingerprint_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        return fingerprint(self.name, self._compared(self.bind(args, kwargs)))

    def differences(self, *calls: tuple[Sequence[Any], Mapping[str, Any]]) -> list[str]:
        """The parameters in which two calls differ."""
        one, other = (self._compared(self.bind(*call)) for call in calls)
        return sorted(
            name for name in one.keys() | other.keys() if one.get(name) != other.get(name)
        )

    def reconcile(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._reconcile(self.bind(args, kwargs)) if self._reconcile else None

    def _key_of(self, arguments: Arguments, given_key: object, task_id: str) -> str:
        if self._key is None:
            return valid_key(task_id if given_key is None else given_key)
        key = valid_key(self._key(arguments))
        if given_key is not None and valid_key(given_key) != key:
            raise KeyConflict(
                f"{self.name} declares the key {key!r} for these arguments, but the call was sent "
                f"with the key {given_key!r}. Send the declared key, or none."
            )
        return key

    def _compared(self, arguments: Arguments) -> dict[str, str]:
        """Defaults are left out, so that adding a parameter with one changes no fingerprint."""
        flat = dict(arguments)
        for name, value in flat.pop(self._extra_keywords, {}).items():  # type: ignore[arg-type]
            flat[f"**{name}" if name in flat else name] = value
        try:
            texts = {
                name: canonical(value, self._simplify)
                for name, value in flat.items()
                if name not in self._ignored
                and not (name in self._defaults and value is self._defaults[name][0])
            }
        except (TypeError, RecursionError) as error:
            raise InvalidCall(
                f"The arguments of {self.name} cannot be compared ({describe(error)}). "
                "Pass plain data, or list the parameter in ignore_args."
            ) from None
        for name, (_, default) in self._defaults.items():
            if name in texts and texts[name] == default:
                del texts[name]
        return texts

    def _canonical_defaults(self) -> dict[str, tuple[Any, str | None]]:
        defaults: dict[str, tuple[Any, str | None]] = {}
        for name, parameter in self._signature.parameters.items():
            default = () if parameter.kind is Parameter.VAR_POSITIONAL else parameter.default
            if default is not Parameter.empty:
                defaults[name] = default, None
                with suppress(TypeError, RecursionError):  # no message can carry its equal
                    defaults[name] = default, canonical(default, self._simplify)
        return defaults

    def _ignored_names(self, options: Options) -> frozenset[str]:
        given = options["ignore_args"]
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, list | tuple | set | frozenset) or not all(
            name in self._signature.parameters or self._extra_keywords for name in names
        ):
            raise options.refuse("ignore_args", f"names among {self._named}")
        return frozenset(names)

    def _key_maker(self, options: Options, option: str) -> Callable[[Arguments], Any] | None:
        if options[option] is None:
            return None
        if isinstance(options[option], str):
            return KeyTemplate(options[option], self._signature.parameters.keys())
        if not callable(options[option]):
            raise InvalidKey(str(options.refuse(option, "a template or a function")))
        call = self._caller(options[option], option)

        def make(arguments: Arguments) -> Any:
            try:
                return call(arguments)
            except Exception as error:
                raise InvalidKey(
                    f"The {option} function of {self.name} raised {describe(error)}."
                ) from error

        return make

    def _caller(self, function: Callable[..., Any], option: str) -> Callable[[Arguments], Any]:
        """Passes the task's arguments by name if the function uses their names, else as a call."""
        try:
            theirs = inspect.signature(function)
        except ValueError:  # a built-in
            theirs = self._signature
        kinds = {parameter.kind for parameter in theirs.parameters.values()}
        names = [p.name for p in theirs.parameters.values() if p.kind not in _VARIADIC]
        by_position = {Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY} & kinds
        if theirs is not self._signature and not by_position and set(names) <= set(self._named):
            if Parameter.VAR_KEYWORD not in kinds:
                return lambda arguments: function(**{name: arguments[name] for name in names})
            return lambda arguments: function(
                **{name: arguments[name] for name in self._named},
                **arguments.get(self._extra_keywords, {}),  # type: ignore[arg-type]
            )

        def as_call(arguments: Arguments) -> inspect.BoundArguments:
            return inspect.BoundArguments(self._signature, arguments)

        sample = as_call(dict.fromkeys(self._named))
        try:
            theirs.bind(*sample.args, **sample.kwargs)
        except TypeError as error:
            raise SetupError(
                f"{self.name}: {option} must take the task's arguments {self._signature}: {error}."
            ) from None
        return lambda arguments: function(*(call := as_call(arguments)).args, **call.kwargs)

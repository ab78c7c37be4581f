"""A guarded task as the rules see it: its parameters, its key and its policy."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any, NamedTuple

from ..base.text import describe
from ..errors import InvalidKey, KeyConflict, SetupError
from . import digests
from .fingerprint import Simplify
from .keys import LONGEST_SUBJECT, KeyTemplate, Spelling, valid_key
from .options import Options, runs_later
from .parameters import VARIADIC, Arguments, Parameters, signature_of
from .policy import Effect
from .spelling import may_hold_a_timestamp, plain, with_timestamps_respelled

Call = tuple[Sequence[Any], Mapping[str, Any]]
_KeyMaker = Callable[[Arguments, Spelling], Any]

_HAVE_ONE_SPELLING = frozenset({str, int, bool, type(None)})


class Identity(NamedTuple):
    key: str  # as this call spells it
    digests: str | None = None  # None in a sender without the task's code
    concurrency_key: str | None = None
    plain_key: str | None = None  # the same for all equal values
    other_spellings: tuple[str, ...] = ()  # under which an equal call may have been recorded


class Definition:
    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        given: Mapping[str, Any],
        simplify: Simplify,
        names_in_scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        options = Options(name, given)
        ignored = _ignored_names(options, signature)
        self.parameters = Parameters(name, signature, ignored, simplify, names_in_scope or {})
        self.policy = options.policy()
        self.aliases = options.names("aliases")
        # None leaves the size of its packs to the relay.
        self.batch = None if options["batch"] is None else options.count("batch")
        self.catch_up = options.count("catch_up")
        self.not_applied_on = options.error_types("not_applied_on")
        self._key = self._key_maker(options, "key")
        self._concurrency_key = self._key_maker(options, "concurrency_key")
        self.rate, self.debounce = options.rate(), options.debounce()
        self.rate = self.rate and self.rate._replace(owner=name)
        # As it was given: two tasks that give the same share a rate.
        self.rate_key_source = name if options["rate_key"] is None else options["rate_key"]
        is_constant = isinstance(self.rate_key_source, str) and "{" not in self.rate_key_source
        is_named = options["rate_key"] is None
        self._rate_key = None if is_constant or is_named else self._key_maker(options, "rate_key")
        if is_constant and not is_named:
            valid_key(self.rate_key_source)
        self.rate_key_varies = self._rate_key is not None
        self.has_rate_key = self.rate is not None or not is_named
        self.is_gated = bool(  # something besides its key decides when an operation may start
            self.policy.review or self._concurrency_key or self.has_rate_key or self.debounce
        )
        self.may_repeat = self.policy.effect in (Effect.IDEMPOTENT, Effect.TRANSACTIONAL)
        # Its operations run in a row for each concurrency key, and nothing else holds one back.
        self.runs_in_a_row = bool(self._concurrency_key) and not (
            self.policy.review
            or self.has_rate_key
            or self.debounce
            or self.policy.concurrency_limit > 1
        )
        if self.is_gated and not self.runs_in_a_row:
            self.batch = 1  # most would only be told to wait
        reconcile = options.function("reconcile")
        self._reconcile = reconcile and self._caller(reconcile, "reconcile")
        self._spelled_defaults = {
            name: default
            for name, default in self.parameters.defaults.items()
            if plain(default) is not default
        }

    @property
    def has_key(self) -> bool:
        return self._key is not None

    @property
    def has_concurrency_key(self) -> bool:
        return self._concurrency_key is not None

    def rate_key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        if self._rate_key is None:
            return str(self.rate_key_source)
        return _respelled(self._rate_key, self.bind(args, kwargs), Spelling.PLAIN, None)

    def answers_to(self, task: str) -> bool:
        return task == self.name or task in self.aliases

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Every parameter's value, defaults included."""
        return self.parameters.with_defaults(self.parameters.given(args, kwargs))

    def leaves_open(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return self.parameters.leaves_open(name, args, kwargs)

    def identify(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], given_key: object, task_id: str
    ) -> Identity:
        given = self.parameters.given(args, kwargs)
        arguments = self.parameters.with_defaults(given)
        key, plain_key, others = self._keys(arguments, given_key, task_id)
        shared = self._concurrency_key
        if self._rate_key:  # so that it is the sender who hears of one that cannot be made
            self.rate_key(args, kwargs)
        if self.debounce:
            valid_key(plain_key, LONGEST_SUBJECT)
        return Identity(
            key,
            self.parameters.digests(given),
            _respelled(shared, arguments, Spelling.PLAIN, None) if shared else None,
            plain_key,
            others,
        )

    def key_of(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], given_key: object, task_id: str
    ) -> str:
        return self._keys(self.bind(args, kwargs), given_key, task_id)[0]

    def digests_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        return self.parameters.digests(self.parameters.given(args, kwargs))

    def differences(self, one: Call, other: Call) -> list[str]:
        """The parameters in which two calls differ."""
        return digests.differences(self.parameters.digests_of_stored(*one), self.digests_of(*other))

    def reconcile(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._reconcile(self.bind(args, kwargs)) if self._reconcile else None

    def _keys(
        self, arguments: Arguments, given_key: object, task_id: str
    ) -> tuple[str, str | None, tuple[str, ...]]:
        if self._key is None:
            return valid_key(task_id if given_key is None else given_key), None, ()
        key = plain_key = valid_key(self._key(arguments, Spelling.AS_GIVEN))
        spellings = {key}
        if not all(type(value) in _HAVE_ONE_SPELLING for value in arguments.values()):
            spellings.add(plain_key := _respelled(self._key, arguments, Spelling.EXACT, key))
        if left_out := {
            name: default
            for name, default in self._spelled_defaults.items()
            if plain(arguments[name]) == plain(default)
        }:
            spellings.add(_respelled(self._key, arguments | left_out, Spelling.AS_GIVEN, key))
        if may_hold_a_timestamp(plain_key):  # a datetime must meet its text, from a JSON sender
            spellings.update(with_timestamps_respelled(key))
            plain_key = with_timestamps_respelled(plain_key)[0]
        if given_key is not None:
            if valid_key(given_key) not in spellings:
                raise KeyConflict(
                    f"{self.name} declares the key {key!r} for these arguments, but the call was "
                    f"sent with the key {given_key!r}. Send the declared key, or none."
                )
            key = valid_key(given_key)
        return key, plain_key, tuple(spellings - {key})

    def _key_maker(self, options: Options, option: str) -> _KeyMaker | None:
        if options[option] is None:
            return None
        if (
            option == "concurrency_key"
            and isinstance(options[option], str)
            and "{" not in options[option]
        ):
            constant = valid_key(options[option])
            return lambda *_: constant
        if isinstance(options[option], str):
            return KeyTemplate(options[option], self.parameters.signature.parameters.keys())
        if not callable(options[option]) or runs_later(options[option]):
            raise InvalidKey(str(options.refuse(option, "a template or a function, not async")))
        call = self._caller(options[option], option)

        def make(arguments: Arguments, spelling: Spelling) -> Any:
            if spelling is not Spelling.AS_GIVEN:
                # A moment keeps its zone: the function may want the local date.
                arguments = {name: plain(value) for name, value in arguments.items()}
            try:
                return call(arguments)
            except Exception as error:
                raise InvalidKey(
                    f"The {option} function of {self.name} raised {describe(error)}."
                ) from error

        return make

    def _caller(self, function: Callable[..., Any], option: str) -> Callable[[Arguments], Any]:
        """Passes the task's arguments by name if the function uses their names, else as a call."""
        ours, named = self.parameters.signature, self.parameters.named
        try:
            theirs = signature_of(function)
        except ValueError:  # a built-in
            theirs = ours
        kinds = {parameter.kind for parameter in theirs.parameters.values()}
        names = [p.name for p in theirs.parameters.values() if p.kind not in VARIADIC]
        by_position = {Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY} & kinds
        if theirs is not ours and not by_position and set(names) <= set(named):
            if Parameter.VAR_KEYWORD not in kinds:
                return lambda arguments: function(**{name: arguments[name] for name in names})
            return lambda arguments: function(
                **{name: arguments[name] for name in named},
                **arguments.get(self.parameters.extra_keywords, {}),  # type: ignore[arg-type]
            )

        def as_call(arguments: Arguments) -> inspect.BoundArguments:
            return inspect.BoundArguments(ours, arguments)

        sample = as_call(dict.fromkeys(named))
        try:
            theirs.bind(*sample.args, **sample.kwargs)
        except TypeError as error:
            raise SetupError(
                f"{self.name}: {option} must take the task's arguments {ours}: {error}."
            ) from None
        return lambda arguments: function(*(call := as_call(arguments)).args, **call.kwargs)


def _respelled(make: _KeyMaker, arguments: Arguments, how: Spelling, otherwise: str | None) -> str:
    """A key that needs the value as it was given, such as an enum's name, has no other spelling."""
    with suppress(InvalidKey):
        return valid_key(make(arguments, how))
    return otherwise or valid_key(make(arguments, Spelling.AS_GIVEN))


def _ignored_names(options: Options, signature: inspect.Signature) -> frozenset[str]:
    names = options.names("ignore_args")
    parameters = signature.parameters
    takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_any and not names <= parameters.keys():
        named = [name for name, parameter in parameters.items() if parameter.kind not in VARIADIC]
        raise options.refuse("ignore_args", f"names among {named}")
    return names

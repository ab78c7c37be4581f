"""What a type checker takes `@once.task` to give. Nothing imports this when the program runs."""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from .task import OnceTask

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")


class TypedTask(OnceTask, Generic[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...  # type: ignore[empty-body]

    def delay(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    def delay_on_commit(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    def si(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    # A signature may leave its first arguments to whoever sends it: one to a chain, a chord or a
    # group's `then`, three to a failure, or all to its own `.delay()`.

    @overload
    def s(self) -> Any: ...

    @overload
    def s(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    @overload
    def s(
        self: Callable[Concatenate[Any, Rest], Any], *args: Rest.args, **kwargs: Rest.kwargs
    ) -> Any: ...

    @overload
    def s(
        self: Callable[Concatenate[Any, Any, Rest], Any], *args: Rest.args, **kwargs: Rest.kwargs
    ) -> Any: ...

    @overload
    def s(
        self: Callable[Concatenate[Any, Any, Any, Rest], Any],
        *args: Rest.args,
        **kwargs: Rest.kwargs,
    ) -> Any: ...

    def s(self, *args: Any, **kwargs: Any) -> Any: ...


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> TypedTask[P, R]: ...

    @overload
    def __call__(self, function: Callable[P, R], /) -> TypedTask[P, R]: ...


class BindingDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> TypedTask[P, R]: ...

    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> TypedTask[P, R]: ...

"""Exceptions that give a case a status other than `failed`."""

UNDECLARED = "the adapter does not declare "
"""Begins the message of `Unsupported`, before the capabilities."""


class Signal(Exception):
    """Base of the exceptions below. None of them ever counts as a library's own refusal."""


class Unsupported(Signal):
    """The case needs a capability that the adapter does not declare."""


class Refused(Signal):
    """Raised by an adapter, with the reason, for a combination of options that it cannot offer.

    The case is `unsupported` and the verdict lists the reason. Refusing a core case fails it.
    """


class NotRun(Signal):
    """The hardware cannot run the case. An adapter raises it on a device that its library lacks."""


class NotRunHere(NotRun):
    """One rank may find this by itself, and that ends the case on all."""


class HarnessError(Signal):
    """The test or the harness is at fault, so the case says nothing about the library."""

"""The name under which pickled parcels record a device."""

from devsafe._ipc._cards import SendersCard


class Card(SendersCard):
    __slots__ = ()

"""Pickles of versions 0.1 and 0.2 name these two classes. Their state is discarded on loading."""


class ParentTie:
    def __setstate__(self, state: object) -> None:
        pass


class GateTie(ParentTie):
    pass

"""A framework's configuration wins over a hub's keywords, which surprises where hubs share it."""

from collections.abc import Mapping

NAMESPACE = "ESSESSEY"
_MEANT_FOR_ALL = ("store", "eager")  # What a test or a deployment changes for every hub.


def override_warning(
    namespace: str, keywords: Mapping[str, object], config: Mapping[str, object]
) -> str | None:
    """Return what to say about one of several hubs that read `config`, if anything."""
    lost = [
        name
        for name, value in keywords.items()
        if name not in _MEANT_FOR_ALL and config.get(name, value) != value
    ]
    if not lost:
        return None
    return (
        f"Several hubs read {namespace}, and it overrides what one of them was given: "
        f'{", ".join(lost)}. Give that hub settings of its own with namespace="OTHER_NAME", or '
        f"move those out of {namespace} and into each hub's keywords."
    )

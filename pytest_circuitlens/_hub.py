"""Names on the Hugging Face hub."""


class HubName(str):
    """A name on the hub, never to be taken for a folder that happens to have the same name."""

"""The mask and score functions that users write. docs/architecture.md follows one through here."""

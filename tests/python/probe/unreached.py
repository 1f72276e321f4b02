"""No import statement leads here."""

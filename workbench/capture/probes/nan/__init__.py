"""The probe for NaN and infinity, with its ways of finding where they began."""

"""What a recording observed, as plain data. Recording and explaining meet only here."""

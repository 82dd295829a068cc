"""Teachers: they write the rationales that SFT learns from."""

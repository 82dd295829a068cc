"""Teachers: of the risk that the encoder is distilled from, and of the rationales that SFT learns from."""

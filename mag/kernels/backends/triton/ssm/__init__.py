"""Recurrent layers: convolutions, the gated delta rule and the selective scan."""

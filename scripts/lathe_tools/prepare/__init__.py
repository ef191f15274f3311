"""`lathe prepare`: from a raw corpus to train.bin, val.bin and a manifest."""

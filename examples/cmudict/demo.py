"""Config that is loaded after config.py, and shrinks the recipe to the few minutes of `make demo`."""

import ritorno
from ritorno import Dim

width = Dim(96, name="model")
encoder_layers, decoder_layers = 2, 1
dropout = 0.0
ctc_scale = 0.0
num_epochs = 2
max_seqs = 200
dynamic_learning_rate = ritorno.warmup_linear(warmup=0.1, end=num_epochs)
learning_rate = 8e-3
beam_size = 2

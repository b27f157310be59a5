"""`nn.tune`: match names, stream Gram matrices, screen, choose, and stream the prior out."""

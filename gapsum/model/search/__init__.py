"""Generates tokens with a network: by greedy decoding, beam search, diverse beam search or sampling.

`decoding` has the options. `beams` has the loop that all searches share, and `candidates` the searches that give
several outputs. `next_token` applies the penalties and bans to one step's logits.
"""

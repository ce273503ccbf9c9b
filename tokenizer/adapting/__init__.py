"""`gapsum tokenizer adapt` gives a trained model a vocabulary that suits a corpus."""

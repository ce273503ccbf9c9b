"""This family is PEGASUS on packed batches. It loads and saves transformers' `PegasusForConditionalGeneration`."""

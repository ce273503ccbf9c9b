"""This package reads labelled data sets, and documents to summarize.

`dataset` is the way in. It has `gapsum.labelled` find and read the files, has `split` draw the splits that are
missing, and keeps the result in `store`. `documents` reads rows one by one, without splitting or caching them.
"""

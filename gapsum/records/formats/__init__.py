"""This package has a reader for each file format.

A reader takes an `InputFile` and the names of the columns that its caller wants, in order of preference. It yields a
`Record` or a `Rejected` for each record.
"""

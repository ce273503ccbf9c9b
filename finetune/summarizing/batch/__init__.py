"""`gapsum summarize`: from records to rows, printed or in a file that resumes."""

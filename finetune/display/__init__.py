"""What reports and human evaluations share: tables in several notations, and self-contained HTML pages."""

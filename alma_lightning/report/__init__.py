"""What people read: the closing summary, the report and the study's figures. Each is a pure function of numbers."""

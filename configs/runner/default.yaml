# This option gives every key of the runner its default.
{}

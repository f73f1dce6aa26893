kind: jinja

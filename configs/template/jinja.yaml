kind: jinja
path: null # a chat template file
kwargs: {}

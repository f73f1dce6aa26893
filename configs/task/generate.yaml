kind: generate

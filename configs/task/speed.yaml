kind: speed

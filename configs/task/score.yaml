kind: score

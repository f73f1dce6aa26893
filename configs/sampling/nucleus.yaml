temperature: 1.0
top_p: 0.9

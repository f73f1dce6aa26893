temperature: 0.0

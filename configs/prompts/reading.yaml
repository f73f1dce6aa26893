name: reading

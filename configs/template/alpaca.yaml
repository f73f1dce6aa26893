kind: alpaca

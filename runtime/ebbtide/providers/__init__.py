"""What is known of providers and models: limits, prices and refusals."""

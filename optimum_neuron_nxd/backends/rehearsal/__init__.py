"""The graphs as Neuron would get them, lowered, audited and run on the CPU. No part of the SDK is needed."""

"""The torch modules of the counting network: encoder, decoder, counting head and tumour branch."""

import datasets


def dataset_of(pairs, image="image", text="text", embed=True):
    """As `datasets` itself lays one out."""
    cells = [{"bytes": file.read_bytes()} if embed else {"path": str(file)} for file, _ in pairs]
    features = datasets.Features({image: datasets.Image(), text: datasets.Value("string")})
    return datasets.Dataset.from_dict({image: cells, text: [caption for _, caption in pairs]}, features)

"""moto's server, with S3's answer to an upload that it does not know.

S3 answers a part of an aborted upload with 404 NoSuchUpload. moto looks the upload up unchecked, and its KeyError
becomes a 500, which a client must take for an outage and retry.
"""

from moto.s3.exceptions import NoSuchUpload
from moto.s3.models import MultipartDict
from moto.server import main


def refuse_unknown_upload(_uploads, upload_id):
    raise NoSuchUpload(upload_id)


if __name__ == "__main__":
    MultipartDict.__missing__ = refuse_unknown_upload
    main()

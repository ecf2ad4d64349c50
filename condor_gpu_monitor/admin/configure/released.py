"""What the released drop-ins said, so that an upgrade can tell their lines from a site's own.

Each word is a digest from `sections.fingerprint`. A release adds those that `drop_ins.fingerprints()`
gives, and none is ever taken out.
"""

RELEASED = {
    "monitor": """
        02208bd5 0844e981 0942aa5e 0b8020a0 0bad1dd5 0dfd9afa 0e61397c 142c7a9e 207a6e74 22842cae 26abcd34
        2a1ebe55 2aa77e2b 2bbbfaef 308b52c5 323caac7 36f95d50 37d7557f 3abbda12 3b54d805 478c6253 4b1f46a4
        4c55ab84 4f9df37d 5333f7ab 55f6da15 58e8262d 62946a4b 6918fbe6 6b335509 6bd59e8f 6c5bc306 744f1761
        85ba207d 8d208f19 8f8fd7d4 90c8c2db 92e4f9ae a1c4a91e a4b0a9d7 afa3d3d7 b87cbfd3 c0983b5a c284686e
        c7804002 c80debac c956b72e ccf240e1 cef3a7eb db1096f5 ddbebe86 df3292f7 f0784259 f5a0803d f84f3797
        f8e18932 f97c794d fb11095b fb88b459
    """,
    "history": """
        0bad1dd5 0e116b41 1875d2e0 19b142ce 20ed43d5 833d2619 86843421 a3d2050d a9f2b5ca c2703756 c60eff94
        c7a5dfd8 dc0084da e202ba39
    """,
    "idle-hold": """
        0bad1dd5 0eb39267 10804789 17492c86 17cd1342 2a70a0e6 2c399a54 3701290e 423ffde1 4b3e16f1 4dcc03a7
        5f9031e2 6025036c 66027db3 7b32763c 7e60f9b0 84768d53 88aca91d 9194127e 952bbd42 9ca3c8fe a5324689
        a6c957dd a733f1bc abc53e28 aeee42c6 b05c7977 c1686ade c698ea33 d4f1e618 e1ec85fe fb7192c5 fb938945
        fe26e99a
    """,
    "idle-mark": """
        0bad1dd5 10804789 17492c86 17cd1342 2a70a0e6 4dcc03a7 5f9031e2 66027db3 7b32763c 822d7633 84768d53
        88aca91d 952bbd42 9ca3c8fe a6c957dd abc53e28 c44361a8 d4f1e618 da14a763 fb7192c5 fe26e99a
    """,
    "leases": """
        065e8927 0bad1dd5 142c7a9e 31841b11 3ee2d9b6 4b47e887 51a0cbc7 748fbeba 810c7eed 8af2d854 90a1b7a8
        9c4cee74 c1aef9de dc9a65f3 df875180 ec430d42 f40a2805 f93524b3 ff6789ef
    """,
    "quarantine": """
        004344b3 01a5d635 0bad1dd5 1ce3a9e8 228f2435 4f16b6aa 793753b6 bb50136b c222a99d c4746d64 d4d330d8
        d9565168 ecb34880
    """,
}

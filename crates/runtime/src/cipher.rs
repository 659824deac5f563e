//! Authenticated encryption with ChaCha20-Poly1305. A sealed text is a random nonce, the ciphertext and its tag.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SystemRandom, generate};

#[derive(Clone)]
pub(crate) struct Cipher(LessSafeKey);

impl Cipher {
    /// The cipher whose key is a hash of `secret`, which must be random.
    pub fn new(secret: &str) -> Self {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &sunward_files::digest(secret.as_bytes()).0);
        Self(LessSafeKey::new(key.expect("a digest is 32 bytes")))
    }

    /// Encrypts `text`. It can be opened only with the same `context`.
    pub fn seal(&self, context: &[u8], text: &[u8]) -> Vec<u8> {
        let nonce: [u8; NONCE_LEN] =
            generate(&SystemRandom::new()).expect("the system has random bytes").expose();
        let mut sealed = Vec::with_capacity(NONCE_LEN + text.len() + CHACHA20_POLY1305.tag_len());
        sealed.extend_from_slice(&nonce);
        sealed.extend_from_slice(text);
        let tag = self.0.seal_in_place_separate_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(context),
            &mut sealed[NONCE_LEN..],
        );
        sealed.extend_from_slice(tag.expect("no text is near the limit of 256 GiB").as_ref());
        sealed
    }

    /// Decrypts `sealed`. Returns `None` if it is damaged, or was made with another key or context.
    pub fn open(&self, context: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, ciphertext) = sealed.split_first_chunk()?;
        let mut text = ciphertext.to_vec();
        let length = self
            .0
            .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), &mut text)
            .ok()?
            .len();
        text.truncate(length);
        Some(text)
    }
}

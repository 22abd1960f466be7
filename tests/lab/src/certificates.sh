# Makes ca.pem, key.pem, and two chains for that key and the name in $1: cert.pem and long.pem.
# key-hash has the hash by which Chromium knows the key.
export OPENSSL_CONF=/dev/null
for key in ca-key 1-key 2-key key; do
    openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out $key.pem
done
authority="-addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign"
server="-key key.pem -subj /CN=$1 -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:$1"
openssl req -x509 -key ca-key.pem -subj /CN=root $authority -out ca.pem
openssl req -x509 -CA ca.pem -CAkey ca-key.pem $server -out cert.pem

# About 16 kB that do not compress.
issuer=ca
for link in 1 2; do
    openssl req -x509 -CA $issuer.pem -CAkey $issuer-key.pem -key $link-key.pem -subj /CN=$link \
        $authority -addext "2.999=DER:04821f40$(openssl rand -hex 8000)" -out $link.pem
    issuer=$link
done
openssl req -x509 -CA 2.pem -CAkey 2-key.pem $server | cat - 2.pem 1.pem >long.pem

openssl pkey -in key.pem -pubout -outform DER | openssl dgst -sha256 -binary | openssl base64 >key-hash
